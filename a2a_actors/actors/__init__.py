"""Everything that changes over time. docs/architecture.md follows one send through these modules."""
