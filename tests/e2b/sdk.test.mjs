// E2B's SDK for Node. `make test` starts the daemon, and says where the SDK is.

import assert from 'node:assert/strict'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { get } from 'node:http'
import { createRequire } from 'node:module'
import { tmpdir } from 'node:os'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

for (const setting of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.equal(new URL(process.env[setting]).hostname, '127.0.0.1')
}
const { Sandbox, Secret, Template } = createRequire(`${process.env.KINDLING_TEST_SDKS}/`)('e2b')

async function create(t, ...options) {
  const sandbox = await Sandbox.create(...options)
  t.after(() => sandbox.kill())
  return sandbox
}

async function eventually(probe) {
  const deadline = Date.now() + 120_000
  while (!(await probe())) {
    assert.ok(Date.now() < deadline)
    await sleep(200)
  }
}

function statusOfPort(sandbox, port) {
  const options = { headers: { Host: sandbox.getHost(port) } }
  return new Promise((resolve, reject) => {
    get(process.env.E2B_API_URL, options, (it) => resolve(it.resume().statusCode)).on('error', reject)
  })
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

test('a sandbox pauses at its timeout, and a request resumes it', async (t) => {
  const lifecycle = { onTimeout: 'pause', autoResume: true }
  const sandbox = await create(t, { timeoutMs: 1000, lifecycle })
  await eventually(async () => (await sandbox.getInfo()).state === 'paused')
  assert.equal((await sandbox.commands.run('echo up')).stdout, 'up\n')
})

test('git, a port, and a change of the network', async (t) => {
  const sandbox = await create(t)
  await sandbox.git.init('repo')
  await sandbox.files.write('repo/new', '')
  assert.equal((await sandbox.git.status('repo')).untrackedCount, 1)

  await sandbox.commands.run('python3 -m http.server', { background: true, timeoutMs: 0 })
  await eventually(async () => (await statusOfPort(sandbox, 8000)) === 200)

  const visit = () => sandbox.commands.run('curl -sf http://allowed.test/')
  await visit()
  await sandbox.updateNetwork({ denyOut: ['0.0.0.0/0'] })
  await assert.rejects(visit(), { exitCode: 22 })
})

test('a rule adds a secret', async (t) => {
  await Secret.create('from-node', 'value')
  t.after(() => Secret.destroy('from-node'))
  const headers = { Authorization: `Token ${Secret.fill('from-node')}` }
  const rules = { 'allowed.test': [{ transform: { headers } }] }
  const sandbox = await create(t, { network: { rules } })
  const { stdout } = await sandbox.commands.run('curl -sk https://allowed.test/echo')
  assert.equal(stdout, 'you sent Token *****.')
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
