//! A quantity reads back as it prints, and sums without overflow.
#![no_main]

use agent_engine::quantity::Quantity;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(quantity) = text.parse::<Quantity>() {
        assert!(quantity + quantity >= quantity);
        assert!(quantity.whole().is_none_or(|whole| whole == quantity.rounded_up()));
        assert_eq!(quantity.to_string().parse(), Ok(quantity));
    }
});
