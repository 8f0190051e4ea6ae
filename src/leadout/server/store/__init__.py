"""What the server keeps of conversations: its replies, and the Responses API's state."""
