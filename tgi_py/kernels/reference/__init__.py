"""Plain torch: short and slow, the oracle for the other back ends and the last resort."""
