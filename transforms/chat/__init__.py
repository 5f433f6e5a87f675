"""What the op `chat` is made of: conversations, their template and their labels."""
