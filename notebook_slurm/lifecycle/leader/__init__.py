"""What the leader of a running attempt decides. runtime/leader carries it out. Start with decisions.py."""
