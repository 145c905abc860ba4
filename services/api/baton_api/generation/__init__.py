"""A request's life, the same for every dialect: one `Request` goes in, and one stream of events comes out."""
