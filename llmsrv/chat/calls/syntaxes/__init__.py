"""How each family of models writes tool calls: one file holds a syntax's parser and its grammar."""
