# One budget that every request shares, which is the worst case for its lock.
budgets:
  - {id: daily, action: credit, per: tenant, cap: 1000000000.00 EUR, period: day}
rules:
  - {id: suspended, tenant: suspended, then: deny}
  - {id: small-credits, action: credit, up_to: 500.00 EUR, then: allow}
  - {id: large-credits, action: credit, currency: EUR, then: ask}
