"""The login side: submitting, watching and controlling runs."""
