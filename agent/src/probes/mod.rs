//! Loads the kernel probes and reads what they count.
