"""Our values as public protobuf messages and back, for the servicers and the clients alike."""
