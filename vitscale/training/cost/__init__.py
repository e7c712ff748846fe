"""What a step costs in time and memory, estimated and measured."""
