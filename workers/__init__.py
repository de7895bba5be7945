"""A worker: scheduler, engine, model runners, and the actor that serves them."""
