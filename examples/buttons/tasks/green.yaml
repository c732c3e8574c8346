prompt: Read the letter on the green button.
colour: green
