"""Which channels are coupled: the trace, its op rules, channel groups, and verifying a rewrite."""
