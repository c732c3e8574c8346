prompt: Read the letter on the red button.
colour: red
