"""What is known of a machine: datasheets, fitted profiles and host overheads."""
