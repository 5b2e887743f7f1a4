"""`recipe: finetune`: all weights of a stored model, trained further."""
