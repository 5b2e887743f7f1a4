"""The base class `Router`, and one file for each built-in routing method."""
