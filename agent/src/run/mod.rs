//! The task that owns the agent's state.
