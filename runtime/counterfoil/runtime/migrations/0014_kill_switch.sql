-- Returns the tenants whose kill switch is on for all actions. An empty string means every tenant.
--
-- The switches are in the optional schema `gateway`, but they also apply to processes that run no gateway. The
-- function runs as its owner, because such a process's role may have no access to that schema.
--
-- It takes the shared lock of gateway.lock_gate(), so enabling a switch waits for the claims in flight, and a later
-- claim reads the switch in a statement that starts after it has committed.
CREATE FUNCTION counterfoil.lock_stopped_tenants() RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtextextended('gateway.gate', 0));
    -- relkind, ONLY and row_security: a view, a child table or a policy could run code as this function's owner.
    IF NOT EXISTS (
        SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE nspname = 'gateway' AND relname = 'switches' AND relkind = 'r'
    ) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT tenant FROM ONLY gateway.switches WHERE action_group = '');
END $$;
