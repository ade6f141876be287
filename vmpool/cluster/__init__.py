"""Many daemons as one service. Calls go from node to node, and what they share goes through NATS."""
