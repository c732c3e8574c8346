prompt: Read the letter on the blue button.
colour: blue
