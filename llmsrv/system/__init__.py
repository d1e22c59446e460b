"""What every layer may need of the machine: its limits, units, errors and helper processes."""
