"""Array, loop, precision and random-number helpers that every kernel shares."""
