# For .github/workflows/. It expects `pip install .` to install your code and steplab.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      acknowledge:
        description: Ids of regressions to accept, instead of running a night
      note:
        description: Why they are accepted

# Each run starts from the store that the one before it saved.
concurrency: steplab-nightly

permissions:
  contents: read
  issues: write

jobs:
  nightly:
    runs-on: ubuntu-latest # hosted runners differ in CPU, and each CPU has a history of its own
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # for the subjects of the commits between two nights
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .

      # A cache never changes, so each run saves a new one, and the prefix finds the newest.
      - name: Restore the store
        id: restore
        uses: actions/cache/restore@v4
        with:
          path: steplab-results
          key: steplab-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: steplab-

      - name: Warn of a lost store
        if: ${{ !steps.restore.outputs.cache-matched-key }}
        run: echo "::warning::No store was restored, so this night has no history to compare with."

      - name: Acknowledge
        if: inputs.acknowledge
        run: steplab changes --acknowledge "$IDS" --note "$NOTE"
        env:
          IDS: ${{ inputs.acknowledge }}
          NOTE: ${{ inputs.note }}

      - name: Run the night
        if: ${{ !inputs.acknowledge }}
        timeout-minutes: 300 # under the job's limit, so that the store is still saved
        run: steplab nightly nightly-quick --keep-traces 3

      # Save after a failed night too, but not if restoring failed: that would lose the history.
      - name: Save the store
        if: always() && steps.restore.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: steplab-results
          key: steplab-${{ github.run_id }}-${{ github.run_attempt }}

      # GitHub drops a cache that is unused for 7 days. This copy of the history outlasts it.
      - name: Upload the history and the report
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: steplab-${{ github.run_attempt }}
          path: |
            steplab-results/steplab.sqlite
            steplab-results/reports/latest-nightly/
          retention-days: 30

      - name: Post the report
        if: ${{ !cancelled() && !inputs.acknowledge && vars.STEPLAB_ISSUE }}
        run: steplab publish --issue "$ISSUE"
        env:
          ISSUE: ${{ vars.STEPLAB_ISSUE }}
          GITHUB_TOKEN: ${{ github.token }}
