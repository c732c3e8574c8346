"""Loading a model, rendering its prompts and running it with each prompt computed once."""
