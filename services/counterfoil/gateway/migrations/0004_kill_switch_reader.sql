-- counterfoil.lock_stopped_tenants() reads the kill switches as its owner, which is another role if two roles
-- migrated the two schemas.
DO $$
DECLARE
    reader regrole := (
        SELECT proowner FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
        WHERE nspname = 'counterfoil' AND proname = 'lock_stopped_tenants'
    );
BEGIN
    IF NOT has_schema_privilege(reader::oid, 'gateway', 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA gateway TO %s', reader);
    END IF;
    IF NOT has_table_privilege(reader::oid, 'gateway.switches', 'SELECT') THEN
        EXECUTE format('GRANT SELECT ON gateway.switches TO %s', reader);
    END IF;
END $$;
