"""What a trace records, whatever ran: entries, breakpoints and blames."""
