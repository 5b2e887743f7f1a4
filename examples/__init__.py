"""Small end-to-end runs that the manual reports. Start them from the repository's root."""
