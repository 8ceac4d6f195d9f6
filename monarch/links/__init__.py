"""Messages between hosts: the user's key, encrypted sockets, links that outlast a break, and gateways."""
