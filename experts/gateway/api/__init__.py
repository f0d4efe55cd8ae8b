"""The HTTP routes: who may call them, what they take, and how they answer."""
