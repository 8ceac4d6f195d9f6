"""The processes of a host: its agent, fork servers and procs, and the meshes that stand for them."""
