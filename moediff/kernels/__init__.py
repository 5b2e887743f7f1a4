"""The routing plan and the expert backends."""
