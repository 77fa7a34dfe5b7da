"""Export flights for other tools: evaluators, spreadsheets, maps, trainers and labelling tools."""
