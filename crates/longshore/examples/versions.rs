//! What a bug report should name: Longshore's version, and each driver's and compiler's.

use longshore::{Platform, VERSION, Vendor};

fn main() {
    println!("longshore {VERSION}");
    for &vendor in Vendor::ALL {
        let driver = Platform::get(vendor).map(|platform| platform.version().to_string());
        let compiler = Platform::compiler(vendor).map(|compiler| compiler.name);
        for (part, found) in [("driver", driver), ("compiler", compiler)] {
            println!("{vendor} {part}: {}", found.unwrap_or_else(|missing| missing.to_string()));
        }
    }
}
