-- One row: the budget definitions whose counters include every release.
CREATE TABLE gateway.counted_budgets (
    singleton   boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    digest      text NOT NULL,
    definitions text[] NOT NULL
);
INSERT INTO gateway.counted_budgets (digest, definitions) VALUES ('', '{}');

-- Volatile, so that it takes its snapshot after the calling statement has waited in lock_gate.
CREATE FUNCTION gateway.get_counted_budgets_digest() RETURNS text LANGUAGE plpgsql VOLATILE AS $$
BEGIN
    RETURN (SELECT digest FROM gateway.counted_budgets);
END $$;

-- Partial, so that only MCP proposals write it.
CREATE INDEX intents_by_payment ON gateway.intents (coalesce(account, ''), amount_minor, tenant)
WHERE starts_with(operation, 'mcp:');
