// E2B's SDK for Node. `make test` starts the daemon, and says where the SDK is.

import assert from 'node:assert/strict'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { createRequire } from 'node:module'
import { tmpdir } from 'node:os'
import { test } from 'node:test'

for (const setting of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.equal(new URL(process.env[setting]).hostname, '127.0.0.1')
}
const { Sandbox, Template } = createRequire(`${process.env.KINDLING_TEST_SDKS}/`)('e2b')

async function create(t, ...options) {
  const sandbox = await Sandbox.create(...options)
  t.after(() => sandbox.kill())
  return sandbox
}

test('commands, input and terminals', async (t) => {
  const { commands, pty } = await create(t, { envs: { A: 'b' } })
  assert.equal((await commands.run('echo $A $USER')).stdout, 'b user\n')
  await assert.rejects(commands.run('exit 3'), { exitCode: 3 })
  await assert.rejects(commands.run('sleep 999', { timeoutMs: 2000 }), { name: 'TimeoutError' })
  const command = await commands.run('cat', { background: true, stdin: true })
  await commands.sendStdin(command.pid, 'fed')
  await commands.closeStdin(command.pid)
  assert.equal((await command.wait()).stdout, 'fed')

  let seen = ''
  const onData = (bytes) => (seen += Buffer.from(bytes))
  const terminal = await pty.create({ cols: 80, rows: 24, onData })
  await pty.resize(terminal.pid, { cols: 123, rows: 31 })
  await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
  await terminal.wait()
  assert.match(seen, /31 123/)
})

test('files, watches and signed URLs', async (t) => {
  const sandbox = await create(t)
  const { files } = sandbox
  let watch
  const changed = new Promise((resolve) => (watch = files.watchDir('/tmp', resolve)))
  await watch
  await files.write(['/tmp/a', 'b/é'].map((path) => ({ path, data: path })))
  assert.equal((await changed).name, 'a')
  await (await watch).stop()
  assert.deepEqual((await files.list('b')).map((it) => it.path), ['/home/user/b/é'])
  assert.equal(await files.read('b/é'), 'b/é')
  assert.equal(await (await fetch(await sandbox.downloadUrl('b/é'))).text(), 'b/é')
  const batch = Array.from({ length: 300 }, (_, at) => ({ path: `c/${at}`, data: 'x' }))
  await files.write(batch, { useOctetStream: true, requestTimeoutMs: 300_000 })
  assert.equal((await files.list('c')).length, 300)
})

test('a sandbox is listed, paused, resumed, copied and killed', async (t) => {
  const metadata = { 'a key': '100% & é' }
  const sandbox = await create(t, { metadata })
  await sandbox.files.write('/dev/shm/mark', 'kept')
  await sandbox.setTimeout(600_000)
  assert.equal((await sandbox.getMetrics()).length, 1)
  assert.equal(await sandbox.pause(), true)
  assert.equal(await sandbox.isRunning(), false)
  const listed = await Sandbox.list({ query: { metadata } }).nextItems()
  assert.deepEqual(listed.map((it) => [it.sandboxId, it.state]), [[sandbox.sandboxId, 'paused']])

  const again = await Sandbox.connect(sandbox.sandboxId)
  assert.equal(await again.isRunning(), true)
  const { snapshotId } = await again.createSnapshot()
  const [fork] = await again.fork()
  for (const copy of [fork, await Sandbox.create(snapshotId)]) {
    assert.equal(await copy.files.read('/dev/shm/mark'), 'kept')
    assert.equal(await Sandbox.kill(copy.sandboxId), true)
  }
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
})

test('a template is built, and a sandbox of it has no network', async (t) => {
  const fileContextPath = mkdtempSync(`${tmpdir()}/context-`)
  t.after(() => rmSync(fileContextPath, { recursive: true }))
  writeFileSync(`${fileContextPath}/a.txt`, 'copied')
  const template = Template({ fileContextPath }).fromTemplate('base')
  // They are uploaded all at once.
  for (const folder of ['opt', 'a', 'b', 'c', 'd', 'e']) template.copy('a.txt', `/${folder}/`)
  await Template.build(template, 'from-node', { cpuCount: 1, memoryMB: 256 })
  const sandbox = await create(t, 'from-node', { allowInternetAccess: false })
  assert.equal(await sandbox.files.read('/opt/a.txt'), 'copied')
  await assert.rejects(sandbox.commands.run('curl -sf http://allowed.test/'), { exitCode: 22 })
})
