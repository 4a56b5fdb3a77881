"""Everything that changes over time. docs/design/architecture.md follows one send through these modules."""
