"""What the formats share: listing files, indexing them, parsing lists, and replacing unreadable files."""
