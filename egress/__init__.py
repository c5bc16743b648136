"""The network half of pinfold: host rules, the proxy and the DNS responder."""
