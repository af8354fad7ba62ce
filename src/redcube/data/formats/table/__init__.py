"""Tables of images, questions and answers."""
