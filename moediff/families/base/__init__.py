"""What a family implements, and the parts that several of them share."""
