"""Linux facilities that both runtimes build on."""
