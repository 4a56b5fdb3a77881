import os

# Read when the libraries are imported. Nothing is traced or reported, whatever the machine has set.
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
os.environ["PYDANTIC_AI_NO_BANNER"] = os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
os.environ["FASTMCP_CHECK_FOR_UPDATES"] = os.environ["FASTMCP_TELEMETRY_MODE"] = "off"
