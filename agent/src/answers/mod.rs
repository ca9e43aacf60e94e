//! The answers that both the command line and the listener for queries give, each as a value and as text.

mod agent_state;
pub(crate) mod diagnosis;
pub(crate) mod pod;
pub(crate) mod report;

pub(crate) use self::agent_state::AgentState;
