"""Data together with the way in which a network is told what they show."""
