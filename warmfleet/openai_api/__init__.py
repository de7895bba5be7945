"""The OpenAI API's request and response bodies, apart from any transport."""
