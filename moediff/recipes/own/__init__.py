"""Users' own recipes: the public base class, and what turns one into a recipe of the engine."""
