"""What happens to a run apart from its steps: failures, takeovers, suspension, ending and so on."""
