"""Other projects' configs and weights, and the files of an export."""
