//! Accounts for each promise's time, and for incidents.
