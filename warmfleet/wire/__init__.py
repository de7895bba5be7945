"""What crosses a process within a fleet: messages, their encoding, and the channels."""
