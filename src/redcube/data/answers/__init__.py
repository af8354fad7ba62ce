"""Answer files from other systems: reading, matching to questions, and answer extraction."""
