"""Every message that passes between services, as tagged msgspec structs: one module for each kind of worker."""
